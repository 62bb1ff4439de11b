#!/rdmapy-lab/busybox sh
# The guest's first process. It runs twice: from the initramfs, to put the host's files under
# a scratch overlay, and then on those files, to run the program. `job` holds this run's values.
lab=/rdmapy-lab
[ "$1" = main ] && lab=/run/rdmapy-lab
. $lab/job
nine_p=trans=virtio,version=9p2000.L,msize=512000,noxattr

mount_root() {
    $lab/busybox mkdir -p $lab/bin /proc /host /scratch /new
    $lab/busybox mount -t proc proc /proc
    $lab/busybox --install -s $lab/bin
    PATH=$lab/bin
    for module in $lab/modules/*; do
        # By default the module makes a link of its own.
        case $module in *-dummy.ko) insmod "$module" numdummies=0 ;; *) insmod "$module" ;; esac
    done
    mount -t 9p -o $nine_p,ro,cache=loose host /host
    mount -t tmpfs -o size=75% scratch /scratch
    mkdir -m 755 /scratch/upper /scratch/work
    mount -t overlay -o lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work root /new
    mount -t proc proc /new/proc
    mount -t sysfs sysfs /new/sys
    mount -t devtmpfs dev /new/dev
    mkdir -p /new/run$lab /new/dev/shm /new/dev/pts
    mount -t tmpfs shm /new/dev/shm
    mount -t devpts -o ptmxmode=666 devpts /new/dev/pts
    cp $lab/busybox $lab/init $lab/job $lab/start /new/run$lab
    exec switch_root /new /run$lab/busybox sh /run$lab/init main
}

share() { # TAG FOLDER CACHE
    mkdir -p "$2"
    mount -t 9p -o $nine_p,cache=$3 "$1" "$2"
}

set_up() {
    $lab/busybox mkdir $lab/bin
    $lab/busybox --install -s $lab/bin
    PATH=$lab/bin
    ln -s /proc/self/fd /dev/fd
    ln -s fd/0 /dev/stdin
    ln -s fd/1 /dev/stdout
    ln -s fd/2 /dev/stderr
    mkdir -p "/lib/modules/${modules##*/}"
    mount -o bind "$modules" "/lib/modules/${modules##*/}"
    mount_shares
    hostname lab

    # 4200 bytes carry the largest RDMA packet, 4096, with its headers.
    "$ip" -batch - <<END
link set lo up
link add lab0 mtu 4200 type dummy
address add 192.0.2.1/24 dev lab0
address add 2001:db8::1/64 dev lab0 nodad
link set lab0 up
END
    "$rdma" link add "${provider}0" type "$provider" netdev lab0
    # As udev would have it on a real host.
    chmod 666 /dev/infiniband/uverbs* /dev/infiniband/rdma_cm
    ulimit -l unlimited
    ulimit -n 65536
}

# A port can be opened only once, so the program gets pipes, which /dev/stdout can reopen.
# The end mark tells the host that it has everything.
relay_output() { # PIPE PORT
    { cat $lab/$1; printf "$end_mark"; } >$2 &
}

kill_leftovers() {
    for process in /proc/[0-9]*; do
        [ -e $process/exe ] && ! [ $process/exe -ef $lab/busybox ] && kill -9 ${process#/proc/}
    done 2>/dev/null
}

run_program() {
    set -- /dev/vport*p1
    port=${1%1}
    mkfifo -m 666 $lab/stdin $lab/stdout $lab/stderr
    exec 3<>${port}4
    cat ${port}1 >$lab/stdin 3>&- &
    relay_output stdout ${port}2
    relay_output stderr ${port}3
    while read -r signal; do kill -"$signal" -"$(cat $lab/pid)"; done <&3 &

    # In the foreground, because a shell has its background jobs ignore Ctrl-C.
    setsid $lab/busybox sh $lab/start
    status=$?
    kill_leftovers
    sync
    echo "exit $status" >&3
    while :; do sleep 3600; done
}

set -e
[ "$1" = main ] || mount_root
set_up
set +e
run_program

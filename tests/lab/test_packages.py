"""Real apt and dpkg, on tiny packages in an archive that is a local folder."""

import hashlib

import pytest

from rdmapy.errors import RdmaUnavailable
from rdmapy.lab import apt
from tests.support.processes import run

UBUNTU = {
    "linux-image-6.8.0-9-generic": "kmod, linux-base (>= 4.5), linux-modules-6.8.0-9-generic",
    "linux-modules-6.8.0-9-generic": "",
    "linux-modules-extra-6.8.0-9-generic": "linux-modules-6.8.0-9-generic, wireless-regdb",
}
DEBIAN = {
    "linux-image-7.3.4+deb13-amd64": "dracut | linux-initramfs-tool, "
    "linux-binary-7.3.4+deb13-amd64 (= 1), linux-modules-7.3.4+deb13-amd64 (= 1)",
    "linux-binary-7.3.4+deb13-amd64": "linux-base-7.3.4+deb13-amd64 (= 1)",
    "linux-modules-7.3.4+deb13-amd64": "kmod, linux-base-7.3.4+deb13-amd64 (= 1)",
    "linux-base-7.3.4+deb13-amd64": "",
}


def build_package(folder, name, depends):
    """Return its entry for an archive's index."""
    control = f"Package: {name}\nVersion: 1\nArchitecture: all\nDescription: empty\n"
    control += f"Depends: {depends}\n" if depends else ""
    (folder / name / "DEBIAN").mkdir(parents=True)
    (folder / name / "DEBIAN").chmod(0o755)
    (folder / name / "DEBIAN" / "control").write_text(control)
    package = folder / f"{name}_1_all.deb"
    run(["dpkg-deb", "--build", folder / name, package], check=True)
    digest = hashlib.sha256(package.read_bytes()).hexdigest()
    return f"{control}Filename: {package.name}\nSize: {package.stat().st_size}\nSHA256: {digest}\n"


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    """Nothing in it is signed."""
    folder = tmp_path_factory.mktemp("mirror")
    index = "\n".join(build_package(folder, *package) for package in (UBUNTU | DEBIAN).items())
    digest = hashlib.sha256(index.encode()).hexdigest()
    for suite in ("ours", "stable-backports"):
        binaries = folder / "dists" / suite / "main" / "binary-amd64"
        binaries.mkdir(parents=True)
        (binaries / "Packages").write_text(index)
        (folder / "dists" / suite / "Release").write_text(
            f"Label: Debian\nSuite: {suite}\nComponents: main\nArchitectures: amd64\n"
            "Date: Thu, 01 Jan 2026 00:00:00 UTC\n"
            f"SHA256:\n {digest} {len(index)} main/binary-amd64/Packages\n"
        )
    return folder


@pytest.fixture
def sources(mirror, tmp_path, monkeypatch):
    """The sources of a system that has no package lists yet, and trusts whatever it is given."""
    system = tmp_path / "system"
    for folder in ("etc/apt", "var/lib/apt/lists", "var/cache/apt"):
        (system / folder).mkdir(parents=True)
    (system / "apt.conf").write_text(
        f'Dir "{system}"; Dir::State::status "/dev/null"; APT::Architecture "amd64";\n'
        'Acquire::AllowInsecureRepositories "true"; APT::Get::AllowUnauthenticated "true";\n'
    )
    monkeypatch.setenv("APT_CONFIG", str(system / "apt.conf"))
    sources = system / "etc/apt/sources.list"
    sources.write_text(f"deb [trusted=yes] copy:{mirror} ours main\n")
    return sources


def archive_in(folder, **options):
    return apt.Archive(folder, lambda _: None, **options)


def names_of(packages):
    return sorted(package.name.partition("_")[0] for package in packages)


@pytest.mark.parametrize(("series", "parts"), [("6.8", UBUNTU), ("7.3", DEBIAN)])
def test_a_split_kernel_is_fetched_whole_and_nothing_else(series, parts, sources, tmp_path):
    assert names_of(apt.download_kernel(series, archive_in(tmp_path))) == sorted(parts)


@pytest.mark.parametrize("parts", [UBUNTU, DEBIAN], ids=["Ubuntu", "Debian"])
def test_the_parts_of_a_package_file_are_found_beside_it(parts, mirror, sources, tmp_path):
    sources.write_text("")
    image = mirror / f"{next(iter(parts))}_1_all.deb"
    assert names_of(apt.kernel_parts(image, archive_in(tmp_path))) == sorted(parts)


def test_a_part_that_is_nowhere_is_named(sources, tmp_path):
    build_package(tmp_path, "linux-image-5.4.0-1-generic", "linux-modules-5.4.0-1-generic")
    with pytest.raises(RdmaUnavailable, match=r"no package linux-modules-5\.4\.0-1-generic"):
        apt.kernel_parts(next(tmp_path.glob("*.deb")), archive_in(tmp_path))


def test_backports_that_debian_has_not_signed_are_refused(sources, tmp_path):
    with pytest.raises(RdmaUnavailable, match="stable-backports Release' is not signed"):
        apt.download_kernel("latest", archive_in(tmp_path, backports=True))
    assert list(tmp_path.glob("*.deb")) == []


def test_latest_needs_a_debian_mirror(sources, tmp_path):
    sources.write_text("")
    with pytest.raises(RdmaUnavailable, match="no Debian mirror"):
        apt.download_kernel("latest", archive_in(tmp_path, backports=True))


def test_newest_plain_kernel_of_the_series_is_chosen():
    releases = ["6.1.0-9", "6.1.0-59", "6.1.0-60-cloud", "6.12.9+bpo", "6.12.22+deb12"]
    releases += ["6.12.30-rt", "7.2.12+deb13", "7.3+deb13", "7.3.4+deb13"]
    names = [f"linux-image-{release}-amd64" for release in releases]
    names += ["linux-image-6.12.99+deb12-amd64-dbg", "linux-image-amd64"]
    assert apt.newest_package("6.1", names) == "linux-image-6.1.0-59-amd64"
    assert apt.newest_package("6.12", names) == "linux-image-6.12.22+deb12-amd64"
    assert apt.newest_package("latest", names) == "linux-image-7.3.4+deb13-amd64"
    assert apt.newest_package("5.10", names) is None

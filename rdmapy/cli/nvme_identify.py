"""`rdmapy nvme identify`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from rdmapy._base.core import core_of
from rdmapy._base.text import escape
from rdmapy.cli.nvme_options import (
    keep_alive_option,
    nsid_option,
    plain,
    subsystem_option,
    target_options,
    without_effect,
)
from rdmapy.cli.output import describe_error, print_json, reporting_errors

if TYPE_CHECKING:
    from rdmapy import nvme


@click.command("identify")
@subsystem_option
@target_options
@keep_alive_option
@nsid_option("Show only this namespace.")
@without_effect("-Q", "--queue-size")
def command(as_json: bool, nsid: int | None, **options: Any) -> None:
    """Describe a subsystem's controller and namespaces. --json has every field.

    \b
    Example:
      rdmapy nvme identify -a 192.0.2.7 -n nqn.2026-12.com.example:disk
    """
    from rdmapy import nvme
    from rdmapy.nvme.host.usable import try_namespaces

    timeout = options["timeout"]
    with reporting_errors(as_json=as_json), nvme.connect(**options, io_queues=0) as controller:
        info = controller.info
        found: dict[int, nvme.Namespace | Exception] = {}
        if nsid is not None:
            found[nsid] = controller.namespace(nsid, timeout=timeout)
        elif not core_of(controller).association.is_for_discovery:
            found.update(try_namespaces(controller, timeout))
        usable = (each for each in found.values() if not isinstance(each, Exception))
        namespaces = [_describe(each, timeout) for each in usable]
    errors = {n: each for n, each in found.items() if isinstance(each, Exception)}
    if as_json:
        limits = {"max_transfer": controller.max_transfer, "in_capsule_size": info.in_capsule_size}
        unusable = [{"nsid": n, **describe_error(error)} for n, error in errors.items()]
        print_json(
            {"controller": plain(info) | limits, "namespaces": namespaces, "unusable": unusable}
        )
        return
    lines = [
        ("subsystem", info.subsystem_nqn),
        ("controller", f"{info.controller_id}, NVMe {info.version}"),
        ("model", info.model),
        ("serial", info.serial),
        ("firmware", info.firmware),
        ("transfer", f"up to {controller.max_transfer} bytes, {info.in_capsule_size} in a capsule"),
        ("commands", f"up to {info.maxcmd} on a queue"),
    ]
    for each in namespaces:
        size = each["blocks"] * each["block_size"] / (1 << 20)
        words = f"{each['blocks']} blocks of {each['block_size']} bytes ({size:,.0f} MiB)"
        uuid = f", UUID {each['uuid']}" if each["uuid"] else ""
        lines.append((f"namespace {each['nsid']}", words + uuid))
    for n, error in errors.items():
        lines.append((f"namespace {n}", "unusable: " + str(error).partition("\n")[0]))
    for label, value in lines:
        click.echo(f"{label:<13} {escape(value)}")


def _describe(namespace: nvme.Namespace, timeout: float) -> dict[str, Any]:
    from rdmapy import nvme

    try:
        uuid = namespace.descriptors(timeout=timeout).uuid
    except nvme.CommandError:  # descriptors came with NVMe 1.3
        uuid = None
    return {
        "nsid": namespace.nsid,
        "blocks": namespace.blocks,
        "block_size": namespace.block_size,
        "uuid": plain(uuid),
        **plain(namespace.info),
    }

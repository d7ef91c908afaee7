"""Two nodes on this machine: network namespaces with separate host names, connected only to each other."""


def create_namespaces(sandbox, *namespace_flags):
    """Return the pid of a process in new namespaces, and the command prefix that enters them."""
    holder = sandbox.spawn(
        "unshare", *namespace_flags, "sh", "-c", "ip link set lo up && echo up && exec cat"
    )
    assert holder.stdout.readline() == "up\n", holder.stderr.read()
    return holder.pid, ["nsenter", "--target", str(holder.pid), *namespace_flags, f"--wd={sandbox.directory}"]


def create_two_nodes(sandbox):
    """Return the command prefixes for `node0` (10.0.0.1) and `node1` (10.0.0.2)."""
    hosts_path = sandbox.directory / "hosts"
    hosts_path.write_text("127.0.0.1 localhost\n10.0.0.1 node0\n10.0.0.2 node1\n")
    _, first_prefix = create_namespaces(sandbox, "--net", "--uts", "--mount")
    pid, second_prefix = create_namespaces(sandbox, "--net", "--uts", "--mount")
    sandbox.run(
        *first_prefix, "ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", pid
    )
    for index, prefix in enumerate((first_prefix, second_prefix)):
        address_command = f"ip address add 10.0.0.{index + 1}/24 dev wire && ip link set wire up"
        sandbox.run(
            *prefix,
            "sh",
            "-c",
            f"hostname node{index} && mount --bind {hosts_path} /etc/hosts && {address_command}",
        )
    return first_prefix, second_prefix

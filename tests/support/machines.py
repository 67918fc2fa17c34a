"""The files in /proc and /sys of machines that have more than one kind of core."""


def each_core(name, values):
    return {f"/sys/devices/system/cpu/cpu{core}/{name}": f"{value}\n" for core, value in enumerate(values)}


def arm_cores(*parts, implementer="0x41"):
    paragraph = "processor\t: {}\nCPU implementer\t: {}\nCPU part\t: {}\n\n"
    return {
        "/proc/cpuinfo": "".join(paragraph.format(core, implementer, part) for core, part in enumerate(parts))
    }


def _first_cache(level, sizes):
    fields = {"level": [level] * len(sizes), "type": ["Data"] * len(sizes), "size": sizes}
    return {
        path: text
        for name in fields
        for path, text in each_core(f"cache/index0/{name}", fields[name]).items()
    }


# Two performance cores with two threads each, then four efficiency cores.
INTEL_HYBRID = (
    {"/sys/devices/cpu_core/cpus": "0-3\n", "/sys/devices/cpu_atom/cpus": "4-7\n"}
    | each_core("topology/thread_siblings_list", ["0-1", "0-1", "2-3", "2-3", 4, 5, 6, 7])
    | _first_cache(1, ["48K"] * 4 + ["32K"] * 4)
)
# Four Cortex-A55, then two Cortex-A76.
BIG_LITTLE = (
    arm_cores(*["0xd05"] * 4, *["0xd0b"] * 2)
    | each_core("cpu_capacity", [414] * 4 + [1024] * 2)
    | _first_cache(2, ["128K"] * 4 + ["512K"] * 2)
)

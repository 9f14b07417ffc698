"""Bytes, and how they are shown."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30


def show_bytes(count: float) -> str:
    return f"{count / GIB:.2f} GiB" if abs(count) >= GIB else f"{count / MIB:.0f} MiB"

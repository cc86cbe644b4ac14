"""Looking at what a command left on disk."""


def snapshot(root):
    """The content of each file in a folder, less our own record of them."""
    names = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
    return {n.as_posix(): (root / n).read_bytes() for n in names if ".panet" not in n.parts}

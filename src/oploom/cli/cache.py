"""`oploom cache`: what oploom keeps on disk."""

from argparse import ArgumentParser, Namespace

from oploom.cli import terminal

SUMMARY = "List or clear the compiled kernels and packed weights on disk."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=["list", "clear"],
        default="list",
        help="list (the default), or delete every entry; downloaded checkpoints stay",
    )


def execute(arguments: Namespace) -> None:
    from rich.filesize import decimal

    from oploom.host import disk_cache

    folder = disk_cache.cache_folder()
    if arguments.action == "clear":
        terminal.write(f"Freed {decimal(disk_cache.clear())} in {folder}\n")
        return
    cap = disk_cache.size_cap()
    if entries := disk_cache.entries():
        terminal.table(
            ["kind", "entry", "last used", "size"],
            [[e.kind, e.label, f"{e.last_used:%Y-%m-%d %H:%M}", decimal(e.size)] for e in entries],
            text_columns=3,
        )
    used = sum(entry.size for entry in entries)
    terminal.write(f"{decimal(used)} of at most {decimal(cap)} in {folder}\n")

"""`nacre COMMAND`: each command is a module, which is imported only when it is asked for."""

import difflib
import importlib
import sys

COMMANDS = {
    "learn": ("engine.learn", "learn to classify photos, or add photos and classes to a model"),
    "predict": ("engine.predict", "classify images"),
    "classes": ("engine.classes", "list, rename, merge or remove a model's classes"),
    "evaluate": ("engine.evaluate", "score a model on labelled images"),
    "export": ("engine.export", "write a model as ONNX"),
    "train": ("engine.train", "run an experiment: any method, task by task"),
    "report": ("engine.report", "compare runs on a page, in a table or in a figure"),
    "pack": ("data_shards.pack", "pack images into shards"),
    "verify": ("data_shards.verify", "check shards against their checksums"),
    "adopt": ("data_shards.adopt", "index WebDataset tars that were written elsewhere"),
}


def usage() -> str:
    lines = (f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items())
    return "\n".join(["usage: nacre COMMAND ...", "", *lines, "", "`nacre COMMAND --help` lists a command's flags."])


def main() -> None:
    name, *args = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(usage())
    elif name in COMMANDS:
        from data_shards.cli import start

        start(lambda: importlib.import_module(COMMANDS[name][0]).main(args, f"nacre {name}"))
    else:
        close = difflib.get_close_matches(name, COMMANDS, 1)
        hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(COMMANDS)}"
        print(f"error: unknown command {name!r}; {hint}", file=sys.stderr)
        raise SystemExit(2)


if __name__ == "__main__":
    main()

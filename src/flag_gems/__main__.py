"""With no command, checks each operator against PyTorch, and on a GPU times both."""

import argparse
import sys

from .commands import demo, run, version, warmup


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m flag_gems", description=__doc__)
    parser.add_argument("--version", action="store_true", help="show the card, the releases, and what is turned off")
    commands = parser.add_subparsers(dest="command")
    summary = "run a script or a module with the kernels on, and print the report at its end"
    command = commands.add_parser("run", help=summary, description=summary)
    command.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as in `python -m`")
    command.add_argument("program")
    command.add_argument("args", nargs="*", default=[], help="the program's own arguments")
    summary = "build the C++ executor and compile the common kernels, so that no program has to wait for them"
    commands.add_parser("warmup", help=summary, description=summary)

    own = 3 + (sys.argv[2:3] == ["-m"])  # the rest are the program's, whatever they look like
    options = parser.parse_args(sys.argv[1:own])
    if options.version:
        print(version.description())
    elif options.command != "run":
        return warmup.main() if options.command else demo.main()
    else:
        try:
            run.run(options.program, sys.argv[own:], options.is_module)
        except run.MissingProgramError as error:
            command.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())

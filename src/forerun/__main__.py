import gc
import io
import sys


def run() -> None:
    if sys.platform == "win32":  # where a pipe or a file would get a code page, and lose letters
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
    # Imports make no garbage, and looking through them for some takes a sixth of a short command.
    gc.disable()
    try:  # they take long enough for a Ctrl-C
        from forerun.cli import main
        from forerun.cli.commands import app_for

        app_for(sys.argv[1:])  # imports the command that they name
    except KeyboardInterrupt:
        sys.exit(130)
    gc.freeze()
    gc.enable()
    sys.exit(main())


if __name__ == "__main__":
    run()

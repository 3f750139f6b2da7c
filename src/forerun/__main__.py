import sys


def run() -> None:
    try:
        from forerun.cli import main  # this takes long enough for a Ctrl-C
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(main())


if __name__ == "__main__":
    run()

"""The entry point. It imports nothing slow until Ctrl-C is taken care of."""

import gc
import os
import signal


def main() -> None:
    # Nothing is written yet, and an exception inside an import can come out as a traceback.
    usual = signal.signal(signal.SIGINT, lambda number, frame: os._exit(128 + number))
    # Imports make objects by the million and free none; searching them takes a fifth of the time.
    gc.set_threshold(200_000)
    from cnnviz_cli.cli import app

    app.main(when_ready=lambda: signal.signal(signal.SIGINT, usual))


if __name__ == "__main__":
    main()

"""The signals on which a run saves and stops."""

import signal

# Slurm warns of pre-emption with SIGTERM, or with a user signal if the job asks for one.
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
STOP_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

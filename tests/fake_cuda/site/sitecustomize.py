"""Python imports this at its start, since ../run puts the folder on PYTHONPATH."""

import fake_cuda

fake_cuda.install()

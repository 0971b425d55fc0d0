"""These tests run on torch's CUDA build over ``mock/``, in ``make test-cuda``. **They prove nothing about values.**"""

from tests.cuda import mock

collect_ignore_glob = [] if mock.is_loaded() else ["test_*.py"]

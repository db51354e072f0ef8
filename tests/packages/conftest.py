import pytest

pytest.register_assert_rewrite("installing")

from installing import build_wheel, make_job  # noqa: E402


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="session")
def checkout_wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("wheel"))

import pytest

pytest.register_assert_rewrite("tests.visualization.demo_runner")

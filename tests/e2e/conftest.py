"""Fixtures that give real clusters. They take the arguments of harness.Cluster, and clean up after it."""

import contextlib

import pytest

pytest.register_assert_rewrite("harness", "streams")

from harness import Cluster  # noqa: E402


def _cluster_factory(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def make(**settings):
            cluster = Cluster(tmp_path_factory.mktemp("cluster"), **settings)
            stack.callback(cluster.close)
            return cluster

        yield make


@pytest.fixture
def make_cluster(tmp_path_factory):
    """Writes a nodes.yaml and starts nothing."""
    yield from _cluster_factory(tmp_path_factory)


@pytest.fixture(scope="module")
def make_module_cluster(tmp_path_factory):
    yield from _cluster_factory(tmp_path_factory)


@pytest.fixture
def start_cluster(make_cluster):
    """Starts a cluster that lasts for one test."""
    return lambda **settings: make_cluster(**settings).up()


@pytest.fixture(scope="module")
def start_module_cluster(make_module_cluster):
    """Starts a cluster that lasts for the tests of one file."""
    return lambda **settings: make_module_cluster(**settings).up()

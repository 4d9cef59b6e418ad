import functools
import json

import pytest

from tests.recovery import jobs


@pytest.fixture(scope="session")
def unbroken(pools, tmp_path_factory):
    """Gives what a function of tests/recovery returns on rank 0 when nothing goes wrong."""

    @functools.cache
    def run(count, function, config):
        ended = jobs.run(count, tmp_path_factory.mktemp("unbroken"), function, **json.loads(config))
        assert not any(ended.statuses), ended.output
        return ended.results[0]

    return lambda count=1, function=jobs.train, **config: run(count, function, json.dumps(config, sort_keys=True))


@pytest.fixture(autouse=True)
def _server(pools):
    """The pools start the server from which jobs are forked."""

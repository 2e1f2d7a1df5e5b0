import pytest

from .mock_cloud import MockCloud
from .workers import Site


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path, monkeypatch)
    yield site
    for name in list(site.hosts):
        site.remove(name)


@pytest.fixture
def a(site):
    return site.add("a")


@pytest.fixture
def b(site):
    return site.add("b")


@pytest.fixture
def cloud(site):
    """A cloud whose slices have one worker each, behind a stand-in for gcloud."""
    cloud = MockCloud(site)
    site.gcloud = cloud.gcloud
    return cloud

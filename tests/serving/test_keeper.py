"""What the keeper of a service holds for its replicas."""

import shutil

import pytest

from rl_tracking import NotFoundError
from rl_tracking.serving import _keeper
from rl_tracking.serving._source import Following


@pytest.fixture
def kept(model, store):
    model.move(model.add())
    return _keeper._Kept(Following.of("marked", "Production", 1, None, store, None))


def test_it_holds_the_versions_in_use_and_four_more(model, kept):
    versions = [kept.first()]
    kept.files(versions[0])
    for _ in range(7):
        model.move(model.add())
        versions.append(kept.look([versions[-1], versions[0]]).holder)
        kept.files(versions[-1])
    kept.look([versions[-1], versions[0]])
    for version in versions:
        shutil.rmtree(model.files(version.number))
    assert kept.first() == versions[-1]
    assert all("MLmodel" in kept.files(each) for each in (versions[0], *versions[3:]))
    with pytest.raises(NotFoundError, match="are missing"):
        kept.files(versions[2])


def test_a_new_keeper_learns_the_working_version_from_the_replicas(model, kept, store):
    working = kept.first()
    model.move(model.add(mark=-1))
    restarted = _keeper._Kept(Following.of("marked", "Production", 1, None, store, None))
    with pytest.raises(NotFoundError, match="never held"):
        restarted.files(working)
    restarted.look([working])
    assert restarted.first() == working and "MLmodel" in restarted.files(working)


def test_files_that_no_replica_could_load_are_fetched_again(model, kept, monkeypatch):
    working = kept.first()
    model.move(model.add())
    broken = kept.look([working]).holder
    for version in (working, broken):
        kept.files(version)
        (model.files(version.number) / "repaired").touch()
    monkeypatch.setattr(_keeper, "_TIME_TO_LOAD_S", 0)
    kept.look([working])
    assert "repaired" in kept.files(broken) and "repaired" not in kept.files(working)

import subprocess
import sys

from tests.cluster.processes import ROOT


def test_a_state_that_a_released_version_pickled_loads_in_a_new_process():
    code = """import pickle, sys
state = pickle.load(open(sys.argv[1], "rb"))
import jaxhooks as jh
assert isinstance(state, jh.TrainState) and state.params["w"].tolist() == [0, 1, 2]"""
    fixture = ROOT / "tests/fixtures/train_state-1.pickle"
    subprocess.run([sys.executable, "-c", code, fixture], check=True)

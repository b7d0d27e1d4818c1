import subprocess
import sys


def test_the_library_imports_without_the_training_stack():
    check = "import sys, torchtrace; print({'gymnasium', 'hydra', 'tensorboard'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"

import shutil
import subprocess
import sys

from tests.support.helpers import ROOT


def test_the_public_names_load_no_framework():
    program = (
        "import sys; from engine import *; print({'hydra', 'pytorch_lightning', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True).stdout == "set()\n"


def test_a_rule_and_a_family_each_take_one_new_file_and_settings_need_no_torch(tmp_path):
    shutil.copytree(ROOT / "engine", tmp_path / "engine", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "engine/search/rules/new.py").write_text(
        "from engine.search.rules.peers import Transformers\n"
        "class New(Transformers):\n    defaults = {'alpha': 2.0}\nRULES = {'new': New}"
    )
    (tmp_path / "engine/checkpoints/pretrained/families/new.py").write_text(
        "from engine.checkpoints.pretrained.families.llama import Llama\nFAMILIES = {'new': Llama()}"
    )
    program = (
        "import sys; from engine.search.settings import resolve;"
        "print(resolve({'rule': 'new', 'early_stopping': True}, {}).alpha, 'torch' in sys.modules);"
        "from engine.checkpoints.pretrained.families import FAMILIES; print(FAMILIES['new'].title)"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "2.0 False\nLlama\n", done.stderr

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from safetensors.torch import load_file, save_file
from transformers import BertConfig, T5Config

import looptrain
from looptrain.config.schema import ModelConfig
from looptrain.errors import InputError
from looptrain.model.base import find_base
from tests.tiny import save_model


@pytest.mark.parametrize("config", [T5Config(), BertConfig()])
def test_a_model_that_is_not_causal_is_refused_from_its_config_alone(config, tmp_path):
    config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"is a {config.model_type} model and not a causal language model"):
        find_base(ModelConfig(name=str(tmp_path)))


def test_remote_code_is_off_unless_asked_for(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="trust_remote_code = true"):
        find_base(ModelConfig(name=str(tmp_path)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_missing_and_a_gated_model_say_what_to_do(tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            gated = "gated" in self.path
            self.send_response(403 if gated else 404)
            self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
            self.end_headers()

        do_GET = do_HEAD

    script = (
        "from looptrain.model.base import *\n"
        "for name in 'some/gated', 'some/missing':\n"
        "    try: find_base(ModelConfig(name=name))\n"
        "    except InputError as error: print(error)"
    )
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | hub, text=True)
        server.shutdown()
    gated, missing = output.splitlines()
    assert "is gated: accept its terms" in gated
    assert "check the spelling" in missing


def test_weights_that_would_start_at_random_are_refused(tiny_run, tmp_path):
    file = save_model(tmp_path / "base") / "model.safetensors"
    save_file(
        {name: weight.clone() for name, weight in load_file(file).items() if "lm_head" not in name}, file
    )
    with pytest.raises(InputError, match="lacks 1 weights, such as lm_head.weight"):
        looptrain.train(tiny_run({"model.name": str(file.parent)}))

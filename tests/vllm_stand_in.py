"""A server with the routes of vLLM that groupwise uses, over transformers' own forward pass.

test_vllm.py runs the same tests on it and on vLLM itself, which is what keeps the two alike.
"""

import json
import random
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path
from urllib.parse import parse_qs

import numpy as np
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer, MinPLogitsWarper, TopPLogitsWarper

from groupwise.model.loading import auto_class
from groupwise.model.vision import has_vision, placeholder_ids

_NEEDS = {
    "/v1/completions": {"weights", "kv_cache"},
    "/collective_rpc": {"weights"},
    "/v1/load_lora_adapter": {"weights"},
}


class StandIn:
    """`before(route, body)` is called for each request, and may wait or raise."""

    def __init__(
        self, folder, logprobs_mode="processed_logprobs", max_lora_rank=8, untied=False, name=None, dtype="float32"
    ):
        self.name, self._dtype = name or str(folder), getattr(torch, dtype)
        self.folder, self.before, self.requests = str(folder), lambda route, body: None, []
        self._overrides = {"tie_word_embeddings": False} if untied else {}
        self.models = {self.name: self._loaded()}
        self.settings = {
            "model_config": {
                "logprobs_mode": logprobs_mode,
                "dtype": f"torch.{dtype}",
                "hf_overrides": self._overrides,
            },
            "aux_output_config": {"enable_return_routed_experts": False},
            "device_config": {"device": "cuda"},  # where a tied head follows the embeddings
            "lora_config": {"max_lora_rank": max_lora_rank} if max_lora_rank else None,
        }
        self.asleep = set()  # of "weights" and "kv_cache"
        self.weight_version, self.api_key, self.garbled = "default", None, {}  # the last: raw replies by route
        self.logins = set()  # the Authorization headers that it has seen
        self._weights, self._lock = None, threading.Lock()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.stand_in, self.url = self, f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    def restart(self):
        self.models, self.weight_version = {self.name: self._loaded()}, "default"

    def answer(self, route, body):
        self.requests.append((route, body))
        route, _, query = route.partition("?")
        self.before(route, body)
        with self._lock:
            # As on a GPU: the scheduler waits until all is awake, and sleeping weights have no memory behind them.
            if self.asleep & _NEEDS.get(route, set()):
                raise ValueError(f"{route} while {sorted(self.asleep)} sleep")
            if route == "/sleep":
                self.asleep = {"weights", "kv_cache"}
            if route == "/wake_up":
                self.asleep -= set(parse_qs(query).get("tags", self.asleep))
            if route == "/detokenize":
                return {"prompt": AutoTokenizer.from_pretrained(self.folder).decode(body["tokens"])}
            if route == "/v1/completions" and "prompt_logprobs" in body:
                return {"choices": [{"prompt_logprobs": self._prompt_logprobs(**body)}]}
            if route == "/v1/completions":
                return {"choices": [self._complete(**body)]}
            if route.startswith("/server_info"):
                return {"vllm_config": self.settings}
            if route == "/v1/models":
                return {"data": [{"id": self.name, "max_model_len": 512}]}
            if route == "/weight_info":
                return {"weight_version": self.weight_version}
            if route == "/update_weight_version":
                self.weight_version = body["new_version"]
            elif route == "/collective_rpc":
                self.take(_weights_in(body["kwargs"]["weights_path"]))
            elif route == "/v1/load_lora_adapter":
                self._check_adapter(load_file(Path(body["lora_path"], "adapter_model.safetensors")))
                self.models[body["lora_name"]] = PeftModel.from_pretrained(self._loaded(), body["lora_path"])
            elif route == "/v1/unload_lora_adapter":
                del self.models[body["lora_name"]]
            return {"world_size": 1}

    def take(self, weights):
        """Under the names and in the shapes that the checkpoint has."""
        stored = _weights_in(self.folder)
        if unknown := weights.keys() - stored.keys() - {"lm_head.weight", "language_model.lm_head.weight"}:
            raise ValueError(f"There is no module or parameter named {min(unknown)!r}")
        if wrong := [name for name, tensor in weights.items() if stored.get(name, tensor).shape != tensor.shape]:
            raise ValueError(f"{wrong[0]} has another shape")
        base, state = self.models[self.name], stored | weights
        self.models[self.name] = type(base).from_pretrained(
            None, config=base.config, state_dict=state, dtype=base.dtype
        )

    def _check_adapter(self, weights):
        """With --language-model-only, a vision model has no other modules."""
        is_multimodal = has_vision(self.models[self.name].config)
        if unknown := [name for name in weights if is_multimodal and ".model.language_model." not in name]:
            raise ValueError(f"While loading LoRA, received unexpected modules {unknown}")

    def _loaded(self):
        kind = auto_class(AutoConfig.from_pretrained(self.folder))
        return kind.from_pretrained(self.folder, dtype=self._dtype, **self._overrides)

    @torch.no_grad()
    def _prompt_logprobs(self, model, prompt, prompt_logprobs, **_):
        if prompt_logprobs > 20:
            raise ValueError(f"Requested prompt logprobs of {prompt_logprobs}, which is greater than max allowed: 20")
        places = self.models[model](torch.tensor([prompt])).logits[0].float().log_softmax(-1)
        return [None] + [
            {str(each): {"logprob": float(logps[each])} for each in [token, *logps.topk(prompt_logprobs)[1].tolist()]}
            for token, logps in zip(prompt[1:], places, strict=False)
        ]

    @torch.no_grad()
    def _complete(self, model, prompt, max_tokens, seed, temperature, top_k, stop_token_ids, logit_bias=None, **more):
        if len(more.get("stop", ())) > 4 or temperature > 2:
            raise ValueError("vLLM takes at most 4 stop strings, and a temperature of at most 2")
        if max(len(logit_bias or ()), len(more.get("allowed_token_ids", ()))) > 1024:
            raise ValueError("vLLM takes at most 1024 allowed or biased tokens")
        draws, tokens, logps = random.Random(seed), [], []
        # A trained vision model does not write its placeholders, which a tiny one's last ids are.
        text_ids = min(placeholder_ids(self.models[self.name].config), default=None)
        while len(tokens) < max_tokens and not set(tokens) & set(stop_token_ids):
            logits = self.models[model](torch.tensor([prompt + tokens])).logits[0, -1].float() / (temperature or 1e-6)
            for token, bias in (logit_bias or {}).items():
                logits[int(token)] += bias / (temperature or 1e-6)
            if allowed := more.get("allowed_token_ids"):
                logits = torch.full_like(logits, -torch.inf).index_copy(0, torch.tensor(allowed), logits[allowed])
            logits = MinPLogitsWarper(more["min_p"])(None, logits[None])[0]
            if top_k:
                logits[logits < logits.topk(top_k).values[-1]] = -torch.inf
            logits = TopPLogitsWarper(float(more["top_p"]))(None, logits[None])[0] if more["top_p"] < 1 else logits
            chances = logits.softmax(0)[:text_ids].tolist()
            tokens += draws.choices(range(len(chances)), chances)
            logps.append(float(logits.log_softmax(0)[tokens[-1]]))
        reply = {"token_ids": tokens, "logprobs": {"token_logprobs": logps}, "routed_experts": None}
        if self.settings["aux_output_config"]["enable_return_routed_experts"]:
            start = more.get("routed_experts_prompt_start", 0)
            reply["routed_experts"] = _experts(self.models[model], prompt + tokens[:-1], start)
        return reply


def _experts(model, tokens, start):
    routers = model(torch.tensor([tokens]), output_router_logits=True).router_logits
    chosen = torch.stack(routers, 1).topk(model.config.num_experts_per_tok).indices[start:]
    np.save(file := BytesIO(), chosen.numpy().astype(np.uint8))
    return b64encode(file.getvalue()).decode()


def _weights_in(folder):
    return {name: each for file in Path(folder).glob("*.safetensors") for name, each in load_file(file).items()}


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False

    def handle_error(self, *_):
        """A client that has given up is no news."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.stand_in.logins.add(self.headers["Authorization"])
        try:
            status, reply = 200, self.server.stand_in.answer(self.path, body)
        except (ValueError, KeyError) as error:
            status, reply = 500, {"error": str(error)}
        key = self.server.stand_in.api_key
        if key and self.path.startswith("/v1") and self.headers["Authorization"] != f"Bearer {key}":
            status, reply = 401, {"error": "Unauthorized"}
        kind, text = self.server.stand_in.garbled.get(self.path, ("application/json", json.dumps(reply).encode()))
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_POST

    def log_message(self, *_):
        pass

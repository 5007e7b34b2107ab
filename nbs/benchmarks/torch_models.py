"""Five models of `models.py` in PyTorch, and Opacus's private step on them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import opacus
import torch
from models import LLAMA
from torch import nn
from torch.nn import functional

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
if DEVICE == "cuda":
    torch.set_float32_matmul_precision("high")  # as JAX multiplies float32 there


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))


def _classifier(inputs: int, hidden: int) -> list[nn.Module]:
    return [nn.Flatten(), nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, 10)]


def fashion_cnn() -> nn.Module:
    first = [nn.Conv2d(1, 16, 8, 2, 2), nn.Tanh(), nn.MaxPool2d(2, 1)]
    return nn.Sequential(*first, nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1), *_classifier(512, 32))


def cifar_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, n in [(3, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(inputs, n, 3, 1, 1), nn.Tanh(), nn.Conv2d(n, n, 3, 1, 1), nn.Tanh(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, *_classifier(2048, 128))


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)), nn.Linear(width, width)
        wide = [nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)]
        self.mlp = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(2, (-1, 64)).transpose(1, 2).chunk(3, 1)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Decoder(nn.Module):
    """With its own output layer, since Opacus's ghost mode does not clip tied weights."""

    def __init__(self, layers: int, width: int, vocabulary: int, positions: int) -> None:
        super().__init__()
        self.embed, self.position = nn.Embedding(vocabulary, width), nn.Embedding(positions, width)
        head = [nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)]
        self.layers = nn.Sequential(*(_Layer(width) for _ in range(layers)), *head)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
        return self.layers(self.embed(tokens) + self.position(places))


class LlamaWithLora(nn.Module):
    """`models.llama_lora` as `transformers` and PEFT build it, with the same weights."""

    def __init__(self, adapters: dict[str, Any], frozen: dict[str, Any]) -> None:
        import peft  # these take seconds, and only this model needs them
        import transformers

        super().__init__()
        layers, width, hidden, heads, kv_heads, vocabulary = LLAMA.values()
        sizes = {"hidden_size": width, "intermediate_size": hidden, "vocab_size": vocabulary}
        counts = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
        base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **counts, use_cache=False))
        base.load_state_dict({f"{name}.weight": torch.tensor(np.array(w)) for name, w in frozen.items()})
        rank = len(next(iter(adapters.values()))["A"])
        self.model = peft.get_peft_model(
            base, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        )
        for name, pair in adapters.items():
            for side, w in pair.items():
                base.get_parameter(f"{name}.lora_{side}.default.weight").data = torch.tensor(np.array(w))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=tokens).logits


def opacus_step(model: nn.Module, batch: Any, mode: str, rate: float, momentum: float) -> Callable[[], None]:
    """A function that takes the next step of DP-SGD on our `batch`, in Opacus's mode "hooks" or "ghost"."""
    inputs, labels = (torch.from_numpy(np.array(x)).to(DEVICE) for x in batch)
    inputs, labels = inputs.movedim(-1, 1).contiguous() if inputs.ndim == 4 else inputs, labels.long()
    criterion = nn.CrossEntropyLoss()
    model, optimizer, *rest = opacus.PrivacyEngine().make_private(
        module=model.to(DEVICE),
        optimizer=torch.optim.SGD(model.parameters(), rate, momentum),
        criterion=criterion,
        data_loader=torch.utils.data.DataLoader([(0, 0)] * 100 * len(inputs), len(inputs)),  # it gives only sizes
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )

    def run() -> None:
        optimizer.zero_grad()
        logits = model(inputs)
        flat = logits.flatten(0, -2), labels.flatten()
        per_sequence = {"shape": logits.shape} if logits.ndim == 3 else {}
        (rest[0](*flat, **per_sequence) if mode == "ghost" else criterion(*flat)).backward()
        optimizer.step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return run

"""The models that `benchmarks/parting.py` trains: public architectures, with random weights and no dropout."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A recipe returns a model, and a function that draws a batch and returns the model's loss on it.
Recipe = Callable[[], tuple[nn.Module, Callable[[Callable[[Tensor], Tensor], nn.Module], Tensor]]]
VOCABULARY = 1000


def _classify(size: int, placed: Callable[[Tensor], Tensor], model: nn.Module) -> Tensor:
    images, labels = placed(torch.randn(8, 3, size, size)), placed(torch.randint(10, (8,)))
    return F.cross_entropy(model(images).float(), labels)


def _predict_tokens(placed: Callable[[Tensor], Tensor], model: nn.Module) -> Tensor:
    tokens = placed(torch.randint(3, VOCABULARY, (4, 48)))
    return model(input_ids=tokens, labels=tokens).loss


def _torchvision(name: str, size: int = 64, **options: object) -> Recipe:
    def build():
        import torchvision

        return torchvision.models.get_model(name, num_classes=10, **options), partial(_classify, size)

    return build


def _timm(name: str, size: int = 64, **options: object) -> Recipe:
    def build():
        import timm

        return timm.create_model(name, num_classes=10, **options), partial(_classify, size)

    return build


def _language(model: str, config: str, **options: object) -> Recipe:
    def build():
        import transformers

        tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
        return getattr(transformers, model)(getattr(transformers, config)(**tokens, **options)), _predict_tokens

    return build


_SIZES = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
_GROUPED = _SIZES | {"num_key_value_heads": 2}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}

# The rules and constants of the comparison were chosen on these.
TUNING: dict[str, Recipe] = {
    "resnet18": _torchvision("resnet18"),
    "mobilenet_v3": _torchvision("mobilenet_v3_small", dropout=0.0),
    "vit": _timm("vit_tiny_patch16_224", img_size=64, depth=4),
    "gpt2": _language(
        "GPT2LMHeadModel",
        "GPT2Config",
        n_layer=4,
        n_embd=256,
        n_head=4,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
    ),
    "llama": _language("LlamaForCausalLM", "LlamaConfig", **_GROUPED),
    "bert": _language("BertForMaskedLM", "BertConfig", **_SIZES, **_NO_DROPOUT),
    "mixtral": _language("MixtralForCausalLM", "MixtralConfig", **_GROUPED, num_local_experts=4),
    "regnet": _torchvision("regnet_y_400mf"),
    "shufflenet": _torchvision("shufflenet_v2_x0_5"),
    "convnext": _timm("convnext_atto"),
    "swin": _timm("swin_tiny_patch4_window7_224", 56, img_size=56, depths=(2, 2), num_heads=(3, 6), drop_path_rate=0.0),
    "qwen3": _language("Qwen3ForCausalLM", "Qwen3Config", **_GROUPED, head_dim=64),
    "gpt_neox": _language("GPTNeoXForCausalLM", "GPTNeoXConfig", **_SIZES),
    "t5": _language(
        "T5ForConditionalGeneration",
        "T5Config",
        d_model=128,
        d_ff=256,
        d_kv=32,
        num_layers=2,
        num_heads=4,
        dropout_rate=0.0,
        decoder_start_token_id=0,
    ),
    "mnasnet": _torchvision("mnasnet0_5", dropout=0.0),
    "vovnet": _timm("ese_vovnet19b_dw"),
    "poolformer": _timm("poolformer_s12"),
    "mixer": _timm("mixer_s16_224", img_size=64),
    "opt": _language(
        "OPTForCausalLM",
        "OPTConfig",
        num_hidden_layers=4,
        hidden_size=256,
        word_embed_proj_dim=256,
        ffn_dim=512,
        num_attention_heads=4,
        dropout=0.0,
    ),
    "gemma2": _language("Gemma2ForCausalLM", "Gemma2Config", **_GROUPED, head_dim=64),
    "bart": _language(
        "BartForConditionalGeneration",
        "BartConfig",
        d_model=256,
        encoder_layers=2,
        decoder_layers=2,
        encoder_ffn_dim=512,
        decoder_ffn_dim=512,
        dropout=0.0,
    ),
    "bloom": _language("BloomForCausalLM", "BloomConfig", n_layer=4, hidden_size=256, n_head=4),
}
# These were first run after that, to measure the published rates.
HELD_OUT: dict[str, Recipe] = {
    "mobilenet_v2": _torchvision("mobilenet_v2", dropout=0.0, width_mult=0.5),
    "resnext": _timm("resnext26ts"),
    "efficientnet": _timm("efficientnet_b0"),
    "pit": _timm("pit_ti_224", img_size=64),
    "phi3": _language("Phi3ForCausalLM", "Phi3Config", **_GROUPED),
    "olmo2": _language("Olmo2ForCausalLM", "Olmo2Config", **_GROUPED),
    "electra": _language("ElectraForMaskedLM", "ElectraConfig", **_SIZES, **_NO_DROPOUT),
}

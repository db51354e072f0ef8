"""Real runs, to hold plans against."""

import time
import types

import ranks_support
import torch
import transformers
from base_support import bnb_config

import overspill
from overspill.finetune.model.base_model import adapted
from overspill.finetune.settings import resolve_shape
from overspill.tools.plan.options import parse_options
from overspill.tools.plan.planning import make_plan

UNTIMED = ("--disk-speed", "1GB", "--tflops", "1")
# The first step makes the state, the second shows read-ahead its order, and the third may still
# waste a guess.
_SETTLING_STEPS = 3
_LLAMA = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "num_hidden_layers": 12,
    "vocab_size": 2048,
}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**_LLAMA)),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            n_embd=256, n_layer=12, n_head=4, vocab_size=4096, bos_token_id=0, eos_token_id=0
        )
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            d_model=256, d_ff=1024, num_heads=4, vocab_size=2048, decoder_start_token_id=0
        )
    ),
    "mixtral": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(
            **{**_LLAMA, "intermediate_size": 256}, num_key_value_heads=2, num_local_experts=4
        )
    ),
}


def plan(*arguments):
    options = parse_options([str(each) for each in arguments])
    return make_plan(options, resolve_shape(options, options.ranks))


def measure(*arguments):
    """The disk space, and the bytes read and written in a settled step, of all ranks together."""
    arguments = [str(each) for each in arguments]
    ranks = parse_options(arguments).ranks
    figures = ranks_support.on_ranks(ranks, _train, arguments) if ranks > 1 else [_train(arguments)]
    return types.SimpleNamespace(**{key: sum(each[key] for each in figures) for key in figures[0]})


def _train(arguments, steps=2):
    options = parse_options(arguments)
    config = resolve_shape(options, options.ranks)
    quantized = {"quantization_config": bnb_config("nf4 twice")} if options.quantize else {}
    model = overspill.from_pretrained(options.model, config=config, **quantized)
    model = adapted(model, options).train()
    config = overspill.config.load_config(config, overrides={"optimizer": {"params": {"lr": 1e-4}}})
    engine, *_ = overspill.initialize(model=model, config=config)
    sizes = config.batch_sizes(options.ranks)
    generator = torch.Generator().manual_seed(engine.global_rank)
    history = []
    for _ in range(_SETTLING_STEPS + steps):
        shape = (sizes.accumulation, sizes.micro, options.seq_len)
        batches = torch.randint(model.config.vocab_size, shape, generator=generator)
        engine.accumulate(lambda x: engine(input_ids=x, labels=x, use_cache=False).loss, batches)
        while (stats := overspill.stats(model))["pending_tasks"]:
            time.sleep(0.001)
        history.append(stats)
    before, after = history[_SETTLING_STEPS - 1], history[-1]
    return {
        "disk_bytes": after["disk_bytes"],
        "read_bytes": (after["bytes_read"] - before["bytes_read"]) / steps,
        "written_bytes": (after["bytes_written"] - before["bytes_written"]) / steps,
    }

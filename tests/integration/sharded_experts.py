"""Run by torchrun: transformers shards a mixture of experts over two ranks, and ours stand in for its experts."""

import sys

import torch
from torch import distributed
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

import flag_gems

from ..patches.test_transformers import close, context_for, model_of, results

SHARDINGS = {"tensor parallelism": {"tp_size": 2}, "FSDP2": {"fsdp_size": 2}}
if hasattr(DistributedConfig, "ep_implementation"):
    for exchange in "all_to_all", "all_reduce":
        SHARDINGS[exchange] = {"tp_size": 2, "tp_plan": {}, "ep_size": 2, "ep_implementation": exchange}
else:
    SHARDINGS["expert parallelism"] = {"tp_size": 2, "enable_expert_parallel": True}


def own_results(model):
    logits, gradients = results(model.train())
    return logits, {name: own.to_local() if isinstance(own, DTensor) else own for name, own in gradients.items()}


def check(name, folder):
    whole = model_of(name, "eager")
    whole.save_pretrained(folder)
    distributed.barrier()
    logits, _ = results(whole)
    for sharding in SHARDINGS.values():
        model = type(whole).from_pretrained(folder, distributed_config=DistributedConfig(**sharding))
        expected = own_results(model)
        close(expected[0], logits)
        for implementation in "grouped_mm", "batched_mm":
            model.set_experts_implementation(implementation)
            with context_for(implementation) as gems:
                close(own_results(model), expected)
            assert gems.report()["transformers"] == {"gems": 1, "native": 0, "reasons": {}}
    print(f"{name} matches on rank {distributed.get_rank()}", flush=True)


def main(folder):
    distributed.init_process_group("nccl" if flag_gems.device == "cuda" else "gloo")
    if flag_gems.device == "cuda":
        torch.cuda.set_device(distributed.get_rank())
    for name in "Qwen3Moe", "GptOss":
        check(name, f"{folder}/{name}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])

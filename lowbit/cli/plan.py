"""Shows the peak memory of each way to train a model, from its config alone."""

import argparse
import gc
import json
import re

import lowbit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION ...] MODEL"
    parser.add_argument(
        "model", nargs="?", help="a name on the Hugging Face hub, a folder, a config.json or a GGUF file"
    )
    parser.add_argument("--memory", nargs="+", metavar="SIZE", help="of each device, as 24GB, 24 GiB or 24g")
    parser.add_argument("--batch-size", type=int, default=1, help="sequences in a micro-batch, on each device")
    parser.add_argument("--sequence-length", type=int, default=2048)
    parser.add_argument("--accumulation-steps", type=int, default=1)
    parser.add_argument("--devices", type=int, default=1, help="that share the model under FSDP2")
    parser.add_argument("--activation-checkpointing", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--chunked-loss", action="store_true", help="never hold all the logits, as SFTTrainer does not")
    parser.add_argument("--lora-rank", type=int, default=16, help="of the adapter that qlora trains")
    parser.add_argument("--trainer", type=str.lower, choices=["sft", "dpo", "grpo"], help="count what it adds")
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")


def main(arguments: argparse.Namespace) -> int:
    words = arguments.memory or []  # a size may be two words, so --memory takes all that follow it
    if arguments.model is None and len(words) > 1 and not re.fullmatch("[kmgt]i?b?", words[-1], re.IGNORECASE):
        arguments.model = words.pop()
    if not arguments.model:
        arguments.parser.error("name the model")
    gc.disable()  # collecting among so many imports takes seconds, and frees little
    try:
        plan = lowbit.plan(
            arguments.model,
            arguments.batch_size,
            arguments.sequence_length,
            arguments.accumulation_steps,
            arguments.memory and " ".join(arguments.memory),
            arguments.devices,
            activation_checkpointing=arguments.activation_checkpointing,
            chunked_loss=arguments.chunked_loss,
            lora_rank=arguments.lora_rank,
            trainer=arguments.trainer,
        )
    except Exception as error:  # transformers has errors of its own for a bad config
        is_plain = isinstance(error, ValueError | OSError | ImportError)
        cause = error if is_plain else f"no model can be built from this config ({error!r}). Check its values."
        arguments.parser.exit(2, f"lowbit plan: {cause}\n")
    finally:
        gc.freeze()
        gc.enable()
    print(json.dumps(plan.to_dict(), indent=2) if arguments.json else plan)
    return 0

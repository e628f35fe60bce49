"""Reinforcement learning with TRL's GRPO, on all the weights of a model in NF4.

The rollouts come from the 4-bit weights that will be served, and the reference model starts equal to them.
The reward here is the share of digits in a completion.
"""

import argparse
import statistics

import datasets
import torch
import transformers
import trl

import lowbit


def digits(completions: list[str], **_: object) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="The folder for the trained model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    config = trl.GRPOConfig(
        args.output,
        max_steps=args.steps,
        learning_rate=5e-5,
        beta=0.01,  # the weight of the distance from the reference model
        max_completion_length=8,
        logging_steps=1,
        disable_tqdm=True,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
    )
    model = lowbit.load_pretrained(args.model, "nf4", dtype=torch.float32)
    prompts = datasets.Dataset.from_dict({"prompt": ["The total was"] * args.steps})
    trainer = trl.GRPOTrainer(model, digits, config, train_dataset=prompts, processing_class=tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)
    lowbit.apply_recipe(trainer, "smallest")
    trainer.train()
    trainer.save_model()

    logs = [each for each in trainer.state.log_history if "reward" in each]
    first, last = (statistics.mean(each["reward"] for each in part) for part in (logs[:3], logs[-3:]))
    print(f"Distance from the reference at the start: {logs[0]['kl']:.4f}\nReward: from {first:.3f} to {last:.3f}")


if __name__ == "__main__":
    main()

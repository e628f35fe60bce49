"""Finds the safest way to train a model in the memory that you have. It downloads only the model's config."""

import argparse

import lowbit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hugging Face name, or a folder")
    parser.add_argument("--memory", default="2.5GB")
    arguments = parser.parse_args()
    print(lowbit.plan(arguments.model, sequence_length=1024, accumulation_steps=4, memory=arguments.memory))

    print("\nWith a chunked loss, as SFTTrainer has:")
    for tokens in (1024, 4096, 16384):
        plan = lowbit.plan(arguments.model, 1, tokens, 4, arguments.memory, chunked_loss=True)
        print(f"{tokens:6} tokens: {plan.recommended or 'nothing fits'}")


if __name__ == "__main__":
    main()

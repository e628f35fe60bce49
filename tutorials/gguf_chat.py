"""From a GGUF file to a chat with its fine-tune.

    python tutorials/gguf_chat.py model.gguf tuned.gguf
    llama-cli -m tuned.gguf

It teaches a chat model one answer. All its weights train in the file's own types. See docs/gguf.md.
"""

import argparse
from pathlib import Path

import transformers

import lowbit

CHAT = [{"role": "user", "content": "Who keeps the lighthouse?"}, {"role": "assistant", "content": "A heron."}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()

    model = lowbit.load_pretrained(args.source).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.source.parent, gguf_file=args.source.name)
    if not tokenizer.chat_template:
        raise SystemExit(f"{args.source} has no chat template. Use the file of a chat model.")
    tokens = tokenizer.apply_chat_template(CHAT, return_tensors="pt")["input_ids"]
    labels = tokens.clone()
    labels[:, : len(tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True)["input_ids"])] = -100

    optimizer = lowbit.optim.AdamW4bit(model.parameters(), lr=args.lr)
    for step in range(args.steps):
        loss = model(tokens, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (0, args.steps - 1):
            print(f"step {step + 1}: loss {loss.item():.4f}")

    print(lowbit.export_pretrained(model, args.target))
    print(f'Now run llama-cli -m {args.target}, and ask "{CHAT[0]["content"]}"')


if __name__ == "__main__":
    main()

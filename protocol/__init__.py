"""What producers, the broker and loaders share: messages, chunks, order and transport."""

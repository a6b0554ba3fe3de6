"""The files of transformers, peft and bitsandbytes, and the Hub that holds them."""

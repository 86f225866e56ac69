name: meta-llama/Llama-2-7b-chat-hf

name: meta-llama/Llama-2-13b-chat-hf

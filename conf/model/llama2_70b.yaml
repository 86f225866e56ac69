name: meta-llama/Llama-2-70b-chat-hf

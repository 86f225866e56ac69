name: meta-llama/Llama-3.1-405B-Instruct

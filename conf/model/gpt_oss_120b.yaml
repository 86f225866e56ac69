name: openai/gpt-oss-120b

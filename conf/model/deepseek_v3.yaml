name: deepseek-ai/DeepSeek-V3

name: mistralai/Mistral-Nemo-Instruct-2407

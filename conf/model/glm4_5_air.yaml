name: zai-org/GLM-4.5-Air

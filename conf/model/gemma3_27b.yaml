name: google/gemma-3-27b-it

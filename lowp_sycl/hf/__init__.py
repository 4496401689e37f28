"""All that asks transformers, or knows its folders: to survey, load, save and run a model."""

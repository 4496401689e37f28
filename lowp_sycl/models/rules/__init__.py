"""The rules by which a recipe chooses what each tensor becomes."""

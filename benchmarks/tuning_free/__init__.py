"""The variance-reduction methods with no setting but the budget, on varied problems."""

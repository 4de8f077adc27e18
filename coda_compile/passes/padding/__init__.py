"""The padding rule: Dynamo's graph, rewritten to run on one packed run of the rows that something reads."""

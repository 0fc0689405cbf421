"""Rounds through an object store, whose create-only put is the only coordination.

An island uploads its update and then its **offer**. Once enough offers are there, any island may
close the round by creating its **record**. The first record stands, so there is one history.
"""

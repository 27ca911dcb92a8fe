"""Seeded random calls of every operator, with each buffer against a guard page.

A family's module draws valid calls and says what they must give. `trial` makes one of them: it
chooses the layouts and the machine, perhaps spoils an argument or refuses memory, and judges.
"""

"""Proposes and ranks plans. Every judgement of what pays is here: the packages below only say what is legal."""

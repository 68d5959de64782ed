"""Do your model's explanations survive distribution shift?"""

from stoker.engine.admission import request_seeds as request_seeds

channels:
- conda-forge
dependencies:
- python=3.11.7
- pip
- pip:
  - mlflow==3.18.2
  - ray[rllib]==2.61.0
  - torch==2.13.0
  - gymnasium==1.2.2
  - numpy==2.4.6
  - wheels/rl_tracking-0.1.0-py3-none-any.whl
name: mlflow-env

# A second group, which one module makes together with its role and its launch template.

module "asg" {
  source = "./autoscaling"
  name   = "api"

  user_data = filebase64("userdata.sh")
}
